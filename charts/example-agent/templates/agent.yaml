{{- define "example-agent.workload" -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}
spec:
  replicas: {{ .Values.replicas }}
  {{- if .Values.aegis.persistence.enabled }}
  strategy: {type: Recreate}
  {{- end }}
  selector:
    matchLabels: {app: {{ .Release.Name }}}
  template:
    metadata:
      labels: {app: {{ .Release.Name }}}
    spec:
      automountServiceAccountToken: false
      containers:
        - name: agent
          image: {{ .Values.image }}
          env:
            - {name: PAY_URL, value: "http://127.0.0.1:7070/pay"}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}

{{- include "aegis.sidecar" (list .Subcharts.aegis (include "example-agent.workload" .)) }}
