{{/* The gateway's container and its volumes, but for a persistent one. */}}
{{- define "aegis.internal.parts" -}}
{{- $settings := include "aegis.internal.settings" . | fromYaml -}}
{{- $name := include "aegis.internal.name" . -}}
{{- $admin := printf "port: %d, scheme: %s" (int $settings.adminPort) (upper $settings.adminScheme) -}}
container:
  name: aegis
  image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
  imagePullPolicy: {{ .Values.image.pullPolicy }}
  args: [{{ eq .Values.role "hub" | ternary "hub" "serve" }}]
  {{- if eq .Values.role "sidecar" }}
  restartPolicy: Always
  {{- else }}
  # It serves on while the Service forgets it.
  lifecycle:
    preStop:
      sleep: {seconds: 5}
  {{- end }}
  env:
    - name: AEGIS_CONFIG
      value: /etc/aegis/aegis.toml
    # The config is read only at a start. This makes a change replace the pod.
    - name: CONFIG_CHECKSUM
      value: {{ toJson $settings.files | sha256sum | quote }}
    {{- range .Values.env }}
    - {{ toJson . }}
    {{- end }}
  ports:
    - {name: aegis-admin, containerPort: {{ int $settings.adminPort }}}
    {{- with $settings.agentsPort }}
    - {name: aegis, containerPort: {{ int . }}}
    {{- end }}
  # A start after a crash rebuilds the index, which may take minutes.
  startupProbe:
    httpGet: {path: /healthz, {{ $admin }}}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 600
  livenessProbe:
    httpGet: {path: /healthz, {{ $admin }}}
    periodSeconds: 10
    timeoutSeconds: 5
    failureThreshold: 6
  readinessProbe:
    httpGet: {path: /readyz, {{ $admin }}}
    periodSeconds: 5
    timeoutSeconds: 5
  terminationMessagePolicy: FallbackToLogsOnError
  resources: {{ .Values.resources | default dict | toJson }}
  securityContext: {{ .Values.securityContext | default dict | toJson }}
  volumeMounts:
    - {name: aegis-config, mountPath: /etc/aegis, readOnly: true}
    - {name: aegis-policies, mountPath: /etc/aegis-policies, readOnly: true}
    - {name: aegis-data, mountPath: /var/lib/aegis}
    - {name: aegis-tmp, mountPath: /tmp}
    {{- if $settings.needsAccount }}
    - {name: aegis-account, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
    {{- end }}
    {{- range .Values.volumeMounts }}
    - {{ toJson . }}
    {{- end }}
volumes:
  - name: aegis-config
    projected:
      defaultMode: 288 # 0440
      sources:
        {{- range .Values.secrets }}
        - secret: {name: {{ quote . }}}
        {{- end }}
        - configMap: {name: {{ $name }}-config}
  - name: aegis-policies
    configMap: {name: {{ $name }}-policies}
  - name: aegis-tmp
    emptyDir: {}
  {{- if not .Values.persistence.enabled }}
  - name: aegis-data
    emptyDir: {}
  {{- end }}
  {{- if $settings.needsAccount }}
  - name: aegis-account
    projected:
      sources:
        - serviceAccountToken: {path: token}
        - configMap: {name: kube-root-ca.crt}
  {{- end }}
  {{- range .Values.volumes }}
  - {{ toJson . }}
  {{- end }}
claim:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: {{ .Values.persistence.size | quote }}
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
{{- end -}}

{{/* Adds the gateway to a workload, and prints that. It takes the chart and the workload, as a map. */}}
{{- define "aegis.internal.workload" -}}
{{- $chart := first . -}}
{{- $workload := last . -}}
{{- $values := $chart.Values -}}
{{- $settings := include "aegis.internal.settings" $chart | fromYaml -}}
{{- $parts := include "aegis.internal.parts" $chart | fromYaml -}}

{{- $spec := $workload.spec -}}
{{- $hasSeveral := false -}}
{{- $advice := "run one" -}}
{{- if eq $workload.kind "CronJob" -}}
  {{- $hasSeveral = ne (toString $spec.concurrencyPolicy) "Forbid" -}}
  {{- $advice = "run one, with concurrencyPolicy: Forbid" -}}
  {{- $spec = $spec.jobTemplate.spec -}}
{{- end -}}
{{- $hasSeveral = or $hasSeveral (gt (int $spec.replicas) 1) (gt (int $spec.parallelism) 1) -}}
{{- if and $hasSeveral (not $settings.hasPostgres) -}}
  {{- fail (printf "several replicas would each have their own budgets, approvals and memory: give the config [postgres], or %s" $advice) -}}
{{- end -}}

{{- $pod := $spec.template.spec -}}
{{- $selector := include "aegis.internal.selector" $chart | fromYaml -}}
{{- $_ := mergeOverwrite $spec.template (dict "metadata" (dict "labels" $selector)) -}}
{{- $_ := set $pod "volumes" (concat ($pod.volumes | default list) $parts.volumes) -}}

{{- /* After the drain come the last shipment and the seal. A sidecar is told to stop only once
  the agent has, so the agent's time comes on top, as the preStop hook's does otherwise. */ -}}
{{- $grace := add $settings.drain 25 -}}
{{- if eq $values.role "sidecar" -}}
  {{- $grace = add $grace (dig "terminationGracePeriodSeconds" 30 $pod) -}}
  {{- $_ := set $pod "initContainers" (prepend ($pod.initContainers | default list) $parts.container) -}}
{{- else -}}
  {{- $grace = max (add $grace 5) $pod.terminationGracePeriodSeconds -}}
  {{- $_ := set $pod "containers" (prepend ($pod.containers | default list) $parts.container) -}}
{{- end -}}
{{- $_ := set $pod "terminationGracePeriodSeconds" $grace -}}

{{- /* The group lets it read secrets and write its volume. By default, each start would also open
  the keys to that group. */ -}}
{{- $security := $pod.securityContext | default dict -}}
{{- $usual := dict "fsGroupChangePolicy" "OnRootMismatch" -}}
{{- with $parts.container.securityContext.runAsGroup -}}
  {{- $_ := set $usual "fsGroup" . -}}
{{- end -}}
{{- range $key, $value := $usual -}}
  {{- $_ := set $security $key (dig $key $value $security) -}}
{{- end -}}
{{- $_ := set $pod "securityContext" $security -}}

{{- if and $values.persistence.enabled (eq $workload.kind "StatefulSet") -}}
  {{- $claim := dict "metadata" (dict "name" "aegis-data") "spec" $parts.claim -}}
  {{- $_ := set $spec "volumeClaimTemplates" (append ($spec.volumeClaimTemplates | default list) $claim) -}}
{{- else if $values.persistence.enabled -}}
  {{- if $hasSeveral -}}
    {{- fail (printf "gateways cannot share a volume: set persistence.enabled=false, use a StatefulSet, or %s" $advice) -}}
  {{- end -}}
  {{- if and (eq $workload.kind "Deployment") (ne (dig "type" "" ($spec.strategy | default dict)) "Recreate") -}}
    {{- fail "in a rolling update two gateways would share a volume: give the Deployment `strategy: {type: Recreate}`, or use a StatefulSet" -}}
  {{- end -}}
  {{- $name := printf "%s-aegis-data" $workload.metadata.name -}}
  {{- $_ := set $pod "volumes" (append $pod.volumes (dict "name" "aegis-data" "persistentVolumeClaim" (dict "claimName" $name))) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ $chart.Release.Namespace | quote }}
  labels: {{- include "aegis.internal.labels" $chart | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep
spec: {{- toYaml $parts.claim | nindent 2 }}
---
{{- end }}
{{ toYaml $workload }}
{{- end -}}
