# Push the GPU image to your registry and name it below. Put model.onnx on a claim called bplat-models.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: bplat
spec:
  # By default a new pod must start before an old one stops, and so would wait for a spare GPU.
  # With a single replica, an update therefore pauses the service.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: bplat}
  template:
    metadata:
      labels: {app: bplat}
    spec:
      enableServiceLinks: false # they would set BPLAT_PORT
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # the drain (10), then at most 66 to answer what was accepted and exit
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: bplat
          image: bplat:gpu
          env:
            - {name: BPLAT_MODEL, value: /models/model.onnx}
            - {name: BPLAT_DRAIN_SECONDS, value: "10"}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "4", memory: 6Gi}
            limits: {cpu: "4", memory: 12Gi, nvidia.com/gpu: 1}
          startupProbe: # 15 minutes, for the engine build
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 3
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models, readOnly: true}
            - {name: cache, mountPath: /cache}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: bplat-models, readOnly: true}
        - name: cache
          emptyDir: {}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: bplat
spec:
  selector: {app: bplat}
  ports:
    - {name: http, port: 80, targetPort: http}
---
# Scales on CPU, which decoding uses. If the GPU fills first, scale on bplat_pending_images through a metrics adapter.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: bplat
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: bplat}
  minReplicas: 1
  maxReplicas: 4
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
