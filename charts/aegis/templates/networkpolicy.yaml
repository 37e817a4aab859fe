{{- if .Values.networkPolicy.enabled }}
{{- $settings := include "aegis.internal.settings" . | fromYaml }}
{{- $rules := .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "aegis.internal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "aegis.internal.selector" . | nindent 6 }}
  policyTypes: [Ingress{{ if $rules.egress }}, Egress{{ end }}]
  {{- /* A rule without peers would admit everyone. */}}
  {{- $ingress := list }}
  {{- range list (list $rules.agents $settings.agentsPort) (list $rules.admin $settings.adminPort) }}
  {{- if and (first .) (last .) }}
  {{- $ingress = append $ingress (dict "from" (first .) "ports" (list (dict "port" (last .)))) }}
  {{- end }}
  {{- end }}
  ingress: {{- toYaml $ingress | nindent 4 }}
  {{- with $rules.egress }}
  egress: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
