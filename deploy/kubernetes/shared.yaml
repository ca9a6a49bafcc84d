# Data, checkpoints and caches. The controller and every worker mount it at the same path.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: lockstep-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
