{{/* Only `aegis.sidecar` is for other charts. Templates in `aegis.internal` may change. */}}

{{- define "aegis.internal.name" -}}
{{- $name := printf "%s-%s" .Release.Name .Chart.Name -}}
{{- if and (contains .Chart.Name .Release.Name) (ne .Values.role "sidecar") -}}
  {{- $name = .Release.Name -}}
{{- end -}}
{{- $name = $name | lower | replace "." "-" | replace "_" "-" -}}
{{- /* A Service's name starts with a letter. */ -}}
{{- $name = regexReplaceAll "^([0-9])" $name "aegis-${1}" -}}
{{- /* A StatefulSet adds 11 characters to its name, in a label of at most 63. */ -}}
{{- if gt (len $name) 52 -}}
  {{- $name = printf "%s-%s" (trunc 43 $name) (sha256sum $name | trunc 8) -}}
{{- end -}}
{{- $name -}}
{{- end -}}

{{/* A sidecar's pod has its own app.kubernetes.io labels. */}}
{{- define "aegis.internal.selector" -}}
aegis-gateway: {{ include "aegis.internal.name" . | quote }}
{{- end -}}

{{- define "aegis.internal.labels" -}}
app.kubernetes.io/name: aegis
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/component: {{ .Values.role }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end -}}

{{/* A duration of the config, such as "1m 30s", in whole seconds. */}}
{{- define "aegis.internal.seconds" -}}
{{- $units := dict "ms" 0.001 "s" 1 "m" 60 "h" 3600 "d" 86400 -}}
{{- $part := "[0-9]+(\\.[0-9]+)?(ms|s|m|h|d)" -}}
{{- $text := toString . | nospace -}}
{{- if not (regexMatch (printf "^(%s)+$" $part) $text) -}}
  {{- fail "config: write `http.drain_timeout` as in \"25s\" or \"1m 30s\", since the grace period is made from it" -}}
{{- end -}}
{{- $sum := 0.0 -}}
{{- range regexFindAll $part $text -1 -}}
  {{- $sum = addf $sum (mulf (regexFind "[0-9.]+" .) (get $units (regexFind "[a-z]+" .))) -}}
{{- end -}}
{{- ceil $sum | int -}}
{{- end -}}

{{/* Checks the values, and gives as YAML what the other templates need to know of the config. */}}
{{- define "aegis.internal.settings" -}}
{{- $role := .Values.role -}}
{{- $text := .Values.config | default "" | trimPrefix "\ufeff" | replace "\r\n" "\n" -}}
{{- $config := fromToml $text -}}
{{- with $config.Error -}}
  {{- fail (printf "config is not TOML: %s" .) -}}
{{- end -}}

{{- $own := dict "data_dir" "/var/lib/aegis/data" "policies" "/etc/aegis-policies" -}}
{{- range $key, $_ := $own -}}
  {{- if hasKey $config $key -}}
    {{- fail (printf "config: remove `%s`, which the chart sets" $key) -}}
  {{- end -}}
{{- end -}}

{{- $listeners := dict -}}
{{- $usual := dict "listen" (eq $role "sidecar" | ternary "127.0.0.1:7070" "0.0.0.0:7070") "admin_listen" "0.0.0.0:7071" -}}
{{- range $key, $address := $usual -}}
  {{- if hasKey $config $key -}}
    {{- $address = get $config $key | toString -}}
  {{- else -}}
    {{- $_ := set $own $key $address -}}
  {{- end -}}
  {{- $port := regexFind ":[0-9]+$" $address | trimPrefix ":" | atoi -}}
  {{- if or (lt $port 1) (gt $port 65535) -}}
    {{- fail (printf "config: `%s` needs an address with a fixed port, such as %q" $key (get $usual $key)) -}}
  {{- end -}}
  {{- $_ := set $listeners $key (dict "port" $port "isOpen" (regexMatch "^(0\\.0\\.0\\.0|\\[::\\]):" $address)) -}}
{{- end -}}
{{- if not $listeners.admin_listen.isOpen -}}
  {{- fail "config: probes come to the pod's address, so remove `admin_listen`, or give it 0.0.0.0 or [::]" -}}
{{- end -}}
{{- if and (eq $role "standalone") (not $listeners.listen.isOpen) -}}
  {{- fail "config: agents come from other pods, so remove `listen`, or give it 0.0.0.0 or [::]" -}}
{{- end -}}

{{- $passing := list -}}
{{- range .Values.volumes -}}
  {{- if or (hasKey . "emptyDir") (hasKey . "ephemeral") -}}
    {{- $passing = append $passing .name -}}
  {{- end -}}
{{- end -}}
{{- range $key := list "trace" "blobs" -}}
  {{- $place := dig "object_store" $key "" $config | toString | trim | trimPrefix "file://" -}}
  {{- $isKept := or (not $place) (contains "://" $place) -}}
  {{- range $.Values.volumeMounts -}}
    {{- $isBelow := hasPrefix (printf "%s/" (clean .mountPath)) (printf "%s/" (clean $place)) -}}
    {{- $isKept = or $isKept (and $isBelow (not (has .name $passing))) -}}
  {{- end -}}
  {{- if not $isKept -}}
    {{- fail (printf "config: `object_store.%s` must outlive the pod, so name a bucket, or a folder below one of volumeMounts" $key) -}}
  {{- end -}}
{{- end -}}

{{- $hasPostgres := hasKey $config "postgres" -}}
{{- if and $hasPostgres (not (hasKey $config "keys")) -}}
  {{- fail "config: [postgres] needs [keys], with a master key or Vault" -}}
{{- end -}}
{{- $isFleet := and $hasPostgres (dig "object_store" "trace" "" $config) -}}
{{- if and (eq $role "hub") (not $isFleet) -}}
  {{- fail "the hub needs the fleet's config, with [postgres] and `object_store.trace`" -}}
{{- end -}}
{{- if and (eq $role "hub") (gt (int .Values.replicas) 1) -}}
  {{- fail "a fleet has one hub, so set replicas to 1; gateways go on while it is down" -}}
{{- end -}}
{{- if and .Values.ephemeral .Values.persistence.enabled -}}
  {{- fail "ephemeral is for running without a volume, so also set persistence.enabled=false" -}}
{{- end -}}
{{- if not (or .Values.persistence.enabled $isFleet .Values.ephemeral) -}}
  {{- fail "without a volume, a pod's keys, trace, memory and budgets are lost with it: give the config [postgres] and `object_store.trace`, or accept that with ephemeral=true" -}}
{{- end -}}
{{- if and .Values.policies (hasKey $config "bundle") -}}
  {{- fail "policies would be ignored, since the config has a [bundle]; remove one of them" -}}
{{- end -}}
{{- if and (eq $role "sidecar") (or (ne (int .Values.replicas) 1) .Values.podLabels .Values.podAnnotations .Values.podSpec) -}}
  {{- fail "replicas, podLabels, podAnnotations and podSpec do nothing for a sidecar; set them in your workload" -}}
{{- end -}}

{{- $head := "" -}}
{{- range $key, $value := $own -}}
  {{- $head = printf "%s%s = %q\n" $head $key $value -}}
{{- end -}}
{{- $vault := dig "keys" "vault" dict $config -}}
{{- $logsInAsPod := and (hasKey $vault "kubernetes_role") (not (hasKey $vault "kubernetes_token_file")) -}}
{{- toYaml (dict
  "files" (merge (dict "aegis.toml" (printf "%s\n%s" $head $text)) (.Values.files | default dict))
  "agentsPort" (and (ne $role "hub") $listeners.listen.isOpen | ternary $listeners.listen.port 0)
  "adminPort" $listeners.admin_listen.port
  "adminScheme" (hasKey $config "admin_tls" | ternary "https" "http")
  "drain" (include "aegis.internal.seconds" (dig "http" "drain_timeout" "25s" $config))
  "hasPostgres" $hasPostgres
  "hasVaultRole" (hasKey $vault "kubernetes_role")
  "needsAccount" (or $logsInAsPod (contains "/run/secrets/kubernetes.io/serviceaccount/" (toJson $config)))
) -}}
{{- end -}}
