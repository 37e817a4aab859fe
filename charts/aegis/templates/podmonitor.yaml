{{- if .Values.podMonitor.enabled }}
{{- $settings := include "aegis.internal.settings" . | fromYaml }}
{{- $labels := mergeOverwrite (include "aegis.internal.labels" . | fromYaml) (.Values.podMonitor.labels | default dict) }}
{{- $endpoint := dict "port" "aegis-admin" "path" "/metrics" "scheme" $settings.adminScheme }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "aegis.internal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aegis.internal.selector" . | nindent 6 }}
  podMetricsEndpoints: {{- mergeOverwrite $endpoint (.Values.podMonitor.endpoint | default dict) | list | toYaml | nindent 4 }}
{{- end }}
