# Values for the chart of prometheus-adapter, which hands the figure to the autoscaler.
rules:
  custom:
    - seriesQuery: pod:fairslice_share_used:ratio_rate2m
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name: {as: gpu_share_used}
      metricsQuery: sum by (<<.GroupBy>>) (<<.Series>>{<<.LabelMatchers>>})
