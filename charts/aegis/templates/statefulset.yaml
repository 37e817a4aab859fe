{{- define "aegis.internal.statefulSet" -}}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "aegis.internal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  serviceName: {{ include "aegis.internal.name" . }}
  # Otherwise a pod that cannot start holds up the upgrade that would mend it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "aegis.internal.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "aegis.internal.labels" . | fromYaml) (.Values.podLabels | default dict) | toJson }}
      {{- with .Values.podAnnotations }}
      annotations: {{ toJson . }}
      {{- end }}
    {{- $usual := dict "automountServiceAccountToken" false "enableServiceLinks" false }}
    spec: {{ mergeOverwrite $usual (.Values.podSpec | default dict) | toJson }}
{{- end -}}

{{- if ne .Values.role "sidecar" }}
{{- include "aegis.internal.workload" (list . (include "aegis.internal.statefulSet" . | fromYaml)) }}
{{- end }}
