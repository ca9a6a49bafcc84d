# Traffic between workers is neither authenticated nor encrypted, so only workers may reach them.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: lockstep-workers
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/component: worker}
