{{- define "fairslice.schedulerConfig" -}}
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
# The only election: a controller leads while the scheduler beside it holds this Lease.
leaderElection:
  leaderElect: true
  resourceName: fairslice
  resourceNamespace: {{ quote .Release.Namespace }}
# The best GPU may be on any node.
percentageOfNodesToScore: 100
podMaxBackoffSeconds: 2
profiles:
  {{- range concat (list "fairslice") (ternary (list "fairslice-claims") list (not (empty (include "fairslice.dra" .)))) }}
  - schedulerName: {{ . }}
    plugins:
      {{- if eq . "fairslice-claims" }}
      # The controller allocates all the claims of these pods.
      multiPoint:
        disabled: [{name: DynamicResources}]
      {{- end }}
      # Stock preemption does not ask the extender, so it would evict pods to no purpose.
      postFilter:
        disabled: [{name: "*"}]
      # The scores that remain are preferences that a pod states. With none, the extender alone decides.
      score:
        disabled: [{name: NodeResourcesFit}, {name: NodeResourcesBalancedAllocation}, {name: ImageLocality}]
    pluginConfig:
      - name: NodeResourcesFit
        args: {ignoredResources: [fairslice.io/slices]}
      - name: PodTopologySpread
        args: {defaultingType: List}
  {{- end }}
extenders:
  - urlPrefix: http://127.0.0.1:9412
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    weight: 1
    nodeCacheCapable: true
    # A gang's binds wait for each other.
    httpTimeout: 40s
{{- end }}
