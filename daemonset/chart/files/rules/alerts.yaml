# docs/reference/alerts.md says what to do about each of these.
groups:
  - name: fairslice-node
    rules:
      - alert: FairsliceAgentDown
        # An agent is known by what it exported, so that the scrape job may have any name. One that has
        # never answered at its present address is known by its port.
        expr: >-
          up == 0 and on (job, instance) last_over_time(fairslice_agent_tenants[1d])
          or up{instance=~".+:9410"} == 0 and on (job) last_over_time(fairslice_agent_tenants[1d])
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: An agent does not answer.
          description: >-
            The agent on {{ or $labels.node $labels.instance }} cannot be scraped. If it is down, quotas
            hold, but time shares do not, and no GPU pod can start there.
      - alert: FairsliceRegistrationLost
        expr: fairslice_agent_up{part="kubelet"} == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: The kubelet is not listening to an agent.
          description: No GPU pod can start on {{ or $labels.node $labels.instance }}.
      - alert: FairsliceAgentDegraded
        expr: fairslice_agent_up{part=~"api_server|disk|gpus|mps"} == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: An agent lacks something that it needs.
          description: The agent on {{ or $labels.node $labels.instance }} has no working {{ $labels.part }}.
      - alert: FairsliceSamplesStale
        expr: fairslice_agent_sample_age_seconds > 5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: NVML does not answer.
          description: >-
            On {{ or $labels.node $labels.instance }}, faults and unenforced processes have gone unwatched
            for {{ $value | humanizeDuration }}.
      - alert: FairsliceGPUFaulty
        expr: fairslice_gpu_out_of_service{cause="hardware"} == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A GPU has a fault.
          description: "{{ $labels.gpu }} on {{ or $labels.node $labels.instance }} takes no new containers."
      - alert: FairsliceGPUContested
        expr: fairslice_gpu_out_of_service{cause="rival"} == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Another device plugin has a GPU.
          description: "{{ $labels.gpu }} on {{ or $labels.node $labels.instance }} takes no new containers."
      - alert: FairsliceGPUSlowed
        # A power cap is usual under load.
        expr: avg_over_time(fairslice_gpu_slowed{cause!="power_cap"}[5m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A GPU's clocks are held down.
          description: >-
            All that runs on {{ $labels.gpu }} on {{ or $labels.node $labels.instance }} is slowed
            ({{ $labels.cause }}).

  - name: fairslice-controller
    rules:
      - alert: FairsliceControllerDown
        # No replica serves the webhook, or none leads. Beneath KAI none should, and none has the part api_server.
        expr: >-
          count(last_over_time(fairslice_controller_leader[1d]))
          unless count(fairslice_controller_up{part="certificate"} == 1)
          or count(up and on (job, instance) last_over_time(fairslice_controller_up{part="api_server"}[1d]))
          unless count(fairslice_controller_leader == 1)
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: No replica of the controller is at work.
          description: New GPU pods are refused or stay pending. Those that run are not affected.

  - name: fairslice-enforcement
    rules:
      - alert: FairsliceEnforcementMissing
        expr: fairslice_gpu_unenforced_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A process uses a GPU with no quota and no turns.
          description: >-
            It runs {{ if $labels.pod }}in {{ $labels.namespace }}/{{ $labels.pod }}{{ else }}outside any
            pod{{ end }}, on {{ $labels.gpu }} of {{ or $labels.node $labels.instance }}.
      - alert: FairsliceArbiterDown
        # One that ends again and again is up at most scrapes.
        expr: >-
          max without (part) (fairslice_agent_up{part="arbiter"}) == 0
          or increase(fairslice_agent_arbiter_restarts_total[10m]) > 3
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: Time shares are not enforced on a node.
          description: The arbiter on {{ or $labels.node $labels.instance }} does not stay up.
      - alert: FairsliceMemoryOverQuota
        # A whole GPU is up to one slice more than its slices.
        expr: >-
          fairslice_container_memory_used_bytes - fairslice_container_memory_limit_bytes > 256 * 2^20
          unless fairslice_container_memory_borrowed_bytes + fairslice_container_memory_suspended_bytes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A container holds more GPU memory than its quota.
          description: "{{ $labels.namespace }}/{{ $labels.pod }} is {{ $value | humanize1024 }}B over."
      - alert: FairsliceShareMissed
        expr: container:fairslice_speed:ratio_rate5m < 0.9 * fairslice_container_time_share_ratio
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A container runs more slowly than its share promises.
          description: >-
            {{ $labels.namespace }}/{{ $labels.pod }} runs at {{ $value | humanizePercentage }} of its own speed on
            {{ $labels.gpu }} of {{ or $labels.node $labels.instance }}.
      - alert: FairsliceFairnessDrift
        expr: avg_over_time(fairslice_gpu_fairness_ratio[5m]) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: A GPU's time is not divided as it should be.
          description: >-
            Jain's index is {{ printf "%.2f" $value }} for {{ $labels.gpu }} on
            {{ or $labels.node $labels.instance }}.

  - name: fairslice-tenants
    rules:
      - alert: FairsliceMemoryRefused
        # The second half is for a container that was refused before it was first scraped.
        expr: >-
          increase(fairslice_container_memory_refusals_total[10m]) > 0
          or (
            fairslice_container_memory_refusals_total > 0
            unless on (namespace, pod, container, gpu)
            last_over_time(fairslice_container_memory_refusals_total[1h] offset 10m)
          )
        labels: {severity: info}
        annotations:
          summary: A container was refused GPU memory at its quota.
          description: Run `fairslice explain -n {{ $labels.namespace }} {{ $labels.pod }}`.
      - alert: FairsliceReservationIdle
        expr: >-
          fairslice_container_memory_limit_bytes
          and rate(fairslice_container_gpu_seconds_total[1h]) < 0.01 * fairslice_container_time_share_ratio + 0.0001
        for: 6h
        labels: {severity: info}
        annotations:
          summary: A container has held GPU memory for hours and hardly used the GPU.
          description: "{{ $labels.namespace }}/{{ $labels.pod }} holds {{ $value | humanize1024 }}B."

  - name: fairslice-openstack
    rules:
      - alert: FairsliceOpenStackOutOfStep
        expr: min by (part) (fairslice_openstack_synced) == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The controller cannot follow OpenStack.
          description: The sync of {{ $labels.part }} has a problem. The last good values hold.
      - alert: FairsliceGPUsMissing
        expr: max by (node) (fairslice_openstack_missing_gpus) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: A node has fewer GPUs than its flavor promises.
          description: NVML shows {{ $value }} too few on {{ $labels.node }}.
