{{- with .Values.networkPolicy }}
{{- if .enabled }}
# The metrics name every tenant. `top`, `explain` and `doctor` read the API server, and need no rule.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "fairslice.namespaced" (list $ "fairslice") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: fairslice
  policyTypes: [Ingress]
  ingress:
    # No selector can name the API server, and the webhook tells nothing of other pods.
    - ports: [{port: 9443}]
    - ports: [{port: 9410}, {port: 9411}]
      from:
        - namespaceSelector:
            matchExpressions:
              - key: kubernetes.io/metadata.name
                operator: In
                values: {{ concat (list $.Release.Namespace $.Values.monitoring.kaiNamespace) .metricsNamespaces | compact | uniq | toJson }}
        {{- with .metricsFrom }}{{ toYaml . | nindent 8 }}{{ end }}
{{- end }}
{{- end }}
