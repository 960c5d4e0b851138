groups:
  - name: fairslice-use
    rules:
      - record: container:fairslice_gpu_time:ratio_rate5m
        expr: rate(fairslice_container_gpu_seconds_total[5m])
      - record: container:fairslice_entitled_time:ratio_rate5m
        expr: rate(fairslice_container_entitled_seconds_total[5m])
      - record: container:fairslice_speed:ratio_rate5m
        expr: clamp_min(1 - rate(fairslice_container_wait_seconds_total[5m]), 0)
      # For an autoscaler. A pod that keeps exactly its share busy has 1, and one that borrows time has more.
      - record: pod:fairslice_share_used:ratio_rate2m
        expr: >-
          sum by (namespace, pod) (rate(fairslice_container_gpu_seconds_total[2m]))
          / (sum by (namespace, pod) (fairslice_container_time_share_ratio) > 0)

  - name: fairslice-chargeback
    rules:
      - record: namespace_pool:fairslice_reserved_gpu_hours:increase1h
        expr: sum by (namespace, pool) (increase(fairslice_pool_reserved_gpu_seconds_total[1h])) / 3600
      - record: namespace_pool:fairslice_used_gpu_hours:increase1h
        expr: sum by (namespace, pool) (increase(fairslice_pool_used_gpu_seconds_total[1h])) / 3600
      - record: namespace_pool:fairslice_borrowed_gpu_hours:increase1h
        expr: sum by (namespace, pool) (increase(fairslice_pool_borrowed_gpu_seconds_total[1h])) / 3600
      # On OpenStack: the project that each namespace had last, so that one that is deleted is still billed.
      - record: namespace_project_id:fairslice_openstack:last1h
        expr: >-
          topk by (namespace) (1,
            max by (namespace, project_id) (max_over_time(timestamp(fairslice_openstack_namespace_info)[1h:1m]))
          ) > bool 0
      - record: project_id:fairslice_reserved_gpu_hours:increase1h
        expr: >-
          sum by (project_id) (
            namespace_pool:fairslice_reserved_gpu_hours:increase1h
            * on (namespace) group_left (project_id) namespace_project_id:fairslice_openstack:last1h
          )
      - record: project_id:fairslice_used_gpu_hours:increase1h
        expr: >-
          sum by (project_id) (
            namespace_pool:fairslice_used_gpu_hours:increase1h
            * on (namespace) group_left (project_id) namespace_project_id:fairslice_openstack:last1h
          )

  # Beneath KAI, a container's pool is its queue.
  - name: fairslice-kai
    rules:
      - record: queue_name:fairslice_reserved_gpus:rate5m
        expr: >-
          sum by (queue_name) (
            label_replace(rate(fairslice_pool_reserved_gpu_seconds_total[5m]), "queue_name", "$1", "pool", "(.*)")
          )
      - record: queue_name:fairslice_used_gpus:rate5m
        expr: >-
          sum by (queue_name) (
            label_replace(rate(fairslice_pool_used_gpu_seconds_total[5m]), "queue_name", "$1", "pool", "(.*)")
          )
      # fairslice sees neither whole GPUs nor parent queues, so those count as allocated.
      - record: queue_name:fairslice_used_or_allocated_gpus:rate5m
        expr: >-
          queue_name:fairslice_used_gpus:rate5m
          + clamp_min(max by (queue_name) (kai_queue_allocated_gpus) - queue_name:fairslice_reserved_gpus:rate5m, 0)
          or max by (queue_name) (kai_queue_allocated_gpus)
