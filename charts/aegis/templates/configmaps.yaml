{{- $settings := include "aegis.internal.settings" . | fromYaml }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aegis.internal.name" . }}-config
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" . | nindent 4 }}
data: {{- toYaml $settings.files | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "aegis.internal.name" . }}-policies
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" . | nindent 4 }}
data: {{- .Values.policies | default dict | toYaml | nindent 2 }}
