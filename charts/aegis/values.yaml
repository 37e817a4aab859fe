# docs/kubernetes.md is the manual.

# standalone: a gateway behind a Service. hub: a fleet's hub.
# sidecar: no pods; your chart passes its workload to the template `aegis.sidecar`.
role: standalone

image:
  repository: aegis
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent

# The text of aegis.toml, without `data_dir` and `policies`. A change replaces the pods.
config: ""
# Files beside it, by name, such as an OpenAPI file or a CA. A change replaces the pods.
files: {}
# Names of Secrets. Each of their keys is a file beside it, in the gateway's container alone.
secrets: []
# The policy folder, by file name. A change is taken up without a restart.
policies: {}

# A volume for each gateway's keys, trace and state.
persistence:
  enabled: true
  size: 10Gi
  storageClass: ""  # the cluster's default
# Allows running with neither a volume nor a fleet. What a pod has is then lost with it.
ephemeral: false

# For the gateway's container, as Kubernetes writes them.
env: []
volumes: []
volumeMounts: []
resources:
  requests:
    cpu: 100m
    memory: 128Mi
  limits:
    memory: 1Gi
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities:
    drop: [ALL]
  seccompProfile:
    type: RuntimeDefault

# For a standalone gateway and the hub. A sidecar's are those of your workload.
replicas: 1
podLabels: {}
podAnnotations: {}
podSpec: {}  # such as serviceAccountName, imagePullSecrets, nodeSelector and affinity

# Once enabled, nothing else reaches the pod, not even an agent's own ports.
networkPolicy:
  enabled: false
  agents:  # the peers that may reach `listen`, unless that is loopback
    - podSelector: {}
  admin: []  # those that may reach `admin_listen`, such as Prometheus and an ingress controller
  egress: []  # rules for the whole pod; without any, it may reach everything

podMonitor:
  enabled: false
  labels: {}
  endpoint: {}  # such as interval, relabelings and tlsConfig
