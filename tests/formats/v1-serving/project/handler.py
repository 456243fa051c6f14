def postprocess(outputs):
    return 2 * outputs
