apiVersion: v1
kind: Service
metadata:
  name: lockstep-controller
spec:
  selector: {app.kubernetes.io/name: lockstep, app.kubernetes.io/component: controller}
  # Workers still need a controller that is shutting down, to commit their last save.
  publishNotReadyAddresses: true
  ports:
    - {name: rpc, port: 7470}
    - {name: https, port: 9470}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: lockstep-controller
spec:
  serviceName: lockstep-controller
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/component: controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: lockstep, app.kubernetes.io/component: controller}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: controller
          image: lockstep
          command:
            - lockstep-controller
            - --listen=0.0.0.0:7470
            - --http-listen=0.0.0.0:9470
            - --state-dir=/var/lib/lockstep
            - --tls-cert=/etc/lockstep/tls/tls.crt
            - --tls-key=/etc/lockstep/tls/tls.key
            - --token-file=/etc/lockstep/tokens/admin.token
            - --read-token-file=/etc/lockstep/tokens/reader.token
            - --worker-token-file=/etc/lockstep/tokens/worker.token
            - --allow-write=/srv/lockstep
          env:
            - {name: XDG_CACHE_HOME, value: /srv/lockstep/.cache}
          ports:
            - {name: rpc, containerPort: 7470}
            - {name: https, containerPort: 9470}
          # The `grpc` kind of probe cannot speak TLS.
          startupProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
          livenessProbe:
            httpGet: {path: /healthz, port: https, scheme: HTTPS}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/lockstep}
            - {name: shared, mountPath: /srv/lockstep}
            - {name: tls, mountPath: /etc/lockstep/tls, readOnly: true}
            - {name: tokens, mountPath: /etc/lockstep/tokens, readOnly: true}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: lockstep-shared}}
        - {name: tls, secret: {secretName: lockstep-tls}}
        - {name: tokens, secret: {secretName: lockstep-tokens}}
  # SQLite needs a disk of its own, not a network file system.
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
