{{/*
Prints your workload with the gateway in it as a native sidecar:

  {{ include "aegis.sidecar" (list .Subcharts.aegis (include "my.workload" .)) }}

The workload is the YAML of one Deployment, StatefulSet, Job or CronJob.
*/}}
{{- define "aegis.sidecar" -}}
{{- if not (and (kindIs "slice" .) (eq (len .) 2) (kindIs "map" (first .)) (kindIs "string" (last .))) -}}
  {{- fail "aegis.sidecar takes (list .Subcharts.aegis WORKLOAD), where WORKLOAD is YAML text" -}}
{{- end -}}
{{- $chart := first . -}}
{{- if ne (toString $chart.Values.role) "sidecar" -}}
  {{- fail "aegis.sidecar needs `role: sidecar` in the values of the aegis chart" -}}
{{- end -}}
{{- $workload := last . | fromYaml -}}
{{- with $workload.Error -}}
  {{- fail (printf "the workload is not YAML: %s" .) -}}
{{- end -}}
{{- $spec := dig "spec" "jobTemplate" "spec" $workload.spec $workload -}}
{{- $pod := dig "template" "spec" dict ($spec | default dict) -}}
{{- $isKnown := has $workload.kind (list "Deployment" "StatefulSet" "Job" "CronJob") -}}
{{- if or (not $isKnown) (not $pod) (regexMatch "(?ms)^kind:.*^kind:" (last .)) -}}
  {{- fail "aegis.sidecar takes one Deployment, StatefulSet, Job or CronJob, with its pod template" -}}
{{- end -}}
{{- include "aegis.internal.checkApart" (list $chart $pod) -}}
{{- include "aegis.internal.workload" (list $chart $workload) -}}
{{- end -}}

{{/* Fails if the pod's own containers would get what is the gateway's. */}}
{{- define "aegis.internal.checkApart" -}}
{{- $chart := first . -}}
{{- $pod := last . -}}
{{- $settings := include "aegis.internal.settings" $chart | fromYaml -}}
{{- if or $pod.shareProcessNamespace $pod.hostPID -}}
  {{- fail "with shareProcessNamespace or hostPID the agent could read the gateway's secrets; remove it" -}}
{{- end -}}
{{- if and $settings.hasVaultRole (ne (toString $pod.automountServiceAccountToken) "false") -}}
  {{- fail "the agent could log in to Vault as the gateway; give the pod `automountServiceAccountToken: false`" -}}
{{- end -}}

{{- $private := list "aegis-data" -}}
{{- range (include "aegis.internal.parts" $chart | fromYaml).volumes -}}
  {{- $private = append $private .name -}}
{{- end -}}
{{- $used := list -}}
{{- range concat ($pod.initContainers | default list) ($pod.containers | default list) -}}
  {{- $container := .name -}}
  {{- range .volumeMounts -}}
    {{- if has .name $private -}}
      {{- fail (printf "the volume %s is the gateway's alone, but the container %s mounts it" .name $container) -}}
    {{- end -}}
  {{- end -}}
  {{- range .env -}}
    {{- $used = append $used ((.valueFrom).secretKeyRef).name -}}
  {{- end -}}
  {{- range .envFrom -}}
    {{- $used = append $used (.secretRef).name -}}
  {{- end -}}
{{- end -}}
{{- range $pod.volumes -}}
  {{- $used = append $used (.secret).secretName -}}
  {{- range (.projected).sources -}}
    {{- $used = append $used (.secret).name -}}
  {{- end -}}
{{- end -}}
{{- range $chart.Values.secrets -}}
  {{- if has . $used -}}
    {{- fail (printf "the Secret %s is the gateway's alone, but the workload uses it too; keep the agent's own token in another, and give that to the gateway in env" .) -}}
  {{- end -}}
{{- end -}}
{{- end -}}
