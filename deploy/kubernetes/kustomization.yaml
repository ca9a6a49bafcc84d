# In this folder, after setting the image below:
#   ../make-secrets.sh secrets lockstep-controller
#   kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [shared.yaml, controller.yaml, workers.yaml, network.yaml]
images:
  - {name: lockstep, newName: lockstep, newTag: 0.3.0}
secretGenerator:
  - name: lockstep-tls
    type: kubernetes.io/tls
    files: [secrets/tls.crt, secrets/tls.key]
  - name: lockstep-tokens
    files: [secrets/admin.token, secrets/reader.token, secrets/worker.token]
  - name: lockstep-worker
    files: [secrets/ca.pem, secrets/worker.token]
