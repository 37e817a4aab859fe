{{- if ne .Values.role "sidecar" }}
{{- $settings := include "aegis.internal.settings" . | fromYaml }}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "aegis.internal.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" . | nindent 4 }}
spec:
  selector: {{- include "aegis.internal.selector" . | nindent 4 }}
  # A console's sign-in and a session with an MCP server on stdio stay on their gateway.
  sessionAffinity: ClientIP
  ports:
    {{- with $settings.agentsPort }}
    - name: agents
      port: {{ int . }}
      targetPort: aegis
    {{- end }}
    - name: admin
      port: {{ int $settings.adminPort }}
      targetPort: aegis-admin
{{- end }}
