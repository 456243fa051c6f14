# A Job copies the data into a claim, and two Workers train on it under torchrun. It is sized for
# two CPUs: for GPUs, add nvidia.com/gpu to the limits and set nprocPerNode to the same number.
#   On this machine:  paceline run examples/pytorchjob/elastic.yaml --mount examples:/opt/examples
#   On a cluster:     push the Dockerfile's image, put its name below, and kubectl apply this file.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: fashion-data
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-download
spec:
  backoffLimit: 2
  template:
    metadata:
      annotations:
        sidecar.istio.io/inject: "false"
    spec:
      restartPolicy: Never
      securityContext: {runAsUser: 500, fsGroup: 500}
      containers:
        - name: download
          image: fashion-mnist:1
          command: [python, /opt/examples/fashion_mnist/data.py, /data/dataset]
          env:
            - {name: XDG_CACHE_HOME, value: /data/cache}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: fashion-data}
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: fashion-elastic
spec:
  nprocPerNode: "1"
  runPolicy:
    cleanPodPolicy: None
    backoffLimit: 6
  elasticPolicy:
    rdzvId: fashion-elastic
    rdzvBackend: c10d
    minReplicas: 2
    maxReplicas: 2
  pytorchReplicaSpecs:
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          securityContext: {runAsUser: 500, fsGroup: 500}
          initContainers:
            - name: wait-for-data # a cluster starts both jobs at once
              image: fashion-mnist:1
              command:
                - sh
                - -c
                - until [ -e /data/dataset/train-labels-idx1-ubyte.gz ]; do sleep 2; done
              volumeMounts:
                - {name: data, mountPath: /data}
          containers:
            - name: pytorch
              image: fashion-mnist:1
              command: [bash, -c]
              args:
                - >-
                  exec torchrun --nnodes ${PET_NNODES} --nproc_per_node ${PET_NPROC_PER_NODE}
                  --rdzv_id ${PET_RDZV_ID} --rdzv_backend ${PET_RDZV_BACKEND}
                  --rdzv_endpoint ${PET_RDZV_ENDPOINT}
                  /opt/examples/plain_ddp/train.py --epochs 1
                  --tensorboard /data/logs --save /data/checkpoints/mnist.pt
              env:
                - {name: FASHION_MNIST_DIR, value: /data/dataset}
                - {name: OMP_NUM_THREADS, value: "1"}
                - {name: USER, value: trainer} # torch asks, and the image has no user 500
              resources:
                limits: {cpu: "1", memory: 2Gi}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: fashion-data}
            - name: shm
              emptyDir: {medium: Memory}
