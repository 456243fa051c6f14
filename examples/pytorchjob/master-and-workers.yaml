# One Master and three Workers that each run plain Python, with the result kept in a claim.
#   On this machine:  paceline run examples/pytorchjob/master-and-workers.yaml --mount examples:/opt/examples
#   On a cluster:     push the Dockerfile's image, put its name below, and kubectl apply this file.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: pvcpy
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
metadata:
  name: pytorch-mnist-ddp-cpu
spec:
  runPolicy:
    backoffLimit: 6
  pytorchReplicaSpecs:
    Master:
      replicas: 1
      restartPolicy: OnFailure
      template: &pod
        metadata:
          annotations:
            sidecar.istio.io/inject: "false"
        spec:
          containers:
            - name: pytorch
              image: fashion-mnist:1
              command: [python, /opt/examples/plain_ddp/train.py]
              args: [--epochs, "2", --save, /mnt/results/mnist.pt]
              env:
                - name: XDG_CACHE_HOME # so that the pods share one download
                  value: /mnt/results/cache
                - name: OMP_NUM_THREADS
                  value: "1"
              resources:
                requests: {cpu: 500m, memory: 1Gi}
                limits: {cpu: "1", memory: 2Gi}
              volumeMounts:
                - {name: results, mountPath: /mnt/results}
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: results
              persistentVolumeClaim: {claimName: pvcpy}
            - name: shm
              emptyDir: {medium: Memory}
    Worker:
      replicas: 3
      restartPolicy: OnFailure
      template: *pod
