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
{{- if ne (dig "metadata" "namespace" $chart.Release.Namespace $workload) $chart.Release.Namespace -}}
  {{- fail "the workload must be in the release's namespace, where the gateway's config is" -}}
{{- end -}}
{{- include "aegis.internal.checkApart" (list $chart $pod $workload.metadata.name) -}}
{{- include "aegis.internal.workload" (list $chart $workload) -}}
{{- end -}}

{{/* Fails if the pod's own containers would get what is the gateway's. */}}
{{- define "aegis.internal.checkApart" -}}
{{- $chart := first . -}}
{{- $pod := index . 1 -}}
{{- $claim := printf "%s-aegis-data" (last .) -}}
{{- $settings := include "aegis.internal.settings" $chart | fromYaml -}}
{{- if or $pod.shareProcessNamespace $pod.hostPID -}}
  {{- fail "with shareProcessNamespace or hostPID the agent could read the gateway's secrets; remove it" -}}
{{- end -}}
{{- $isAccountSecret := or $settings.hasVaultRole $settings.needsAccount -}}
{{- if and $isAccountSecret (ne (toString $pod.automountServiceAccountToken) "false") -}}
  {{- fail "the agent would have the service account that the gateway logs in with; give the pod `automountServiceAccountToken: false`" -}}
{{- end -}}

{{- $private := list "aegis-data" -}}
{{- range (include "aegis.internal.parts" $chart | fromYaml).volumes -}}
  {{- $private = append $private .name -}}
{{- end -}}
{{- /* The Secrets of which the workload has one key, and those that it has whole. */ -}}
{{- $partly := list -}}
{{- $wholly := include "aegis.internal.secretsIn" $pod.volumes | fromJsonArray -}}
{{- range concat ($pod.initContainers | default list) ($pod.containers | default list) -}}
  {{- $container := .name -}}
  {{- range .volumeMounts -}}
    {{- if has .name $private -}}
      {{- fail (printf "the volume %s is the gateway's alone, but the container %s mounts it" .name $container) -}}
    {{- end -}}
  {{- end -}}
  {{- range .env -}}
    {{- $partly = append $partly ((.valueFrom).secretKeyRef).name -}}
  {{- end -}}
  {{- range .envFrom -}}
    {{- $wholly = append $wholly (.secretRef).name -}}
  {{- end -}}
{{- end -}}
{{- range $pod.volumes -}}
  {{- if eq (toString (.persistentVolumeClaim).claimName) $claim -}}
    {{- fail (printf "the claim %s is the gateway's alone" $claim) -}}
  {{- end -}}
  {{- range (.projected).sources -}}
    {{- if and $isAccountSecret .serviceAccountToken (not (.serviceAccountToken).audience) -}}
      {{- fail "the agent would have the service account that the gateway logs in with; give its token an audience of its own" -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $mounted := include "aegis.internal.secretsIn" $chart.Values.volumes | fromJsonArray -}}
{{- range concat ($chart.Values.secrets | default list) $mounted -}}
  {{- if has . (concat $partly $wholly) -}}
    {{- fail (printf "the Secret %s is the gateway's alone, but the workload uses it too; keep the agent's own token in another, and give that to the gateway in env" .) -}}
  {{- end -}}
{{- end -}}
{{- range $chart.Values.env -}}
  {{- with ((.valueFrom).secretKeyRef).name -}}
    {{- if has . $wholly -}}
      {{- fail (printf "the gateway reads the Secret %s, and the workload has all of it; give the agent only its own key, with secretKeyRef" .) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The names of the Secrets in a list of volumes, as JSON. */}}
{{- define "aegis.internal.secretsIn" -}}
{{- $names := list -}}
{{- range . -}}
  {{- $names = append $names (.secret).secretName -}}
  {{- range (.projected).sources -}}
    {{- $names = append $names (.secret).name -}}
  {{- end -}}
{{- end -}}
{{- compact $names | toJson -}}
{{- end -}}
