{{- if include "fairslice.dra" . }}
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  {{- include "fairslice.metadata" "gpu.fairslice.io" | nindent 2 }}
spec:
  selectors:
    # A device with no UUID only pads its slice.
    - cel:
        expression: device.driver == "gpu.fairslice.io" && has(device.attributes["gpu.fairslice.io"].uuid)
---
# The scheduler would round such mistakes, or say only that it cannot allocate the claim.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "fairslice.metadata" "fairslice-claims" | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: [v1]
        resources: [resourceclaims, resourceclaimtemplates]
        operations: [CREATE]
  variables:
    - name: devices
      expression: >-
        (request.resource.resource == 'resourceclaims' ? dyn(object).spec : dyn(object).spec.spec).?devices.orValue({})
    # For each request, those of its choices that are ours.
    - name: ours
      expression: >-
        variables.devices.?requests.orValue([]).map(each,
          (has(each.exactly) ? [each.exactly] : each.?firstAvailable.orValue([])).filter(choice,
            choice.deviceClassName == 'gpu.fairslice.io'))
    - name: amounts
      expression: variables.ours.map(choices, choices.map(choice, choice.?capacity.?requests.orValue({})))
  validations:
    - expression: variables.amounts.all(choices, choices.all(each, each.all(key, key in ['memory', 'time'])))
      message: a request for gpu.fairslice.io has an unknown capacity; write memory or time, with no prefix
    - expression: >-
        variables.amounts.all(choices, choices.all(each, !has(each.time)
          || string(each.time).matches('^(0|[2-9]|[1-9][0-9]{1,2}|1000|1k|1e3)$')))
      message: >-
        the capacity time is in thousandths of a GPU's time: write "200" for a fifth and "1000" for all, or "0"
    - expression: >-
        variables.amounts.all(choices, choices.all(each, !has(each.memory)
          || !quantity(string(each.memory)).isLessThan(quantity('1Mi'))))
      message: the capacity memory is less than 1Mi; give its unit, like 512Mi or 4Gi
    {{- if and (eq .Values.mode "node") (lt (int (semver .Capabilities.KubeVersion.Version).Minor) 36) }}
    - expression: variables.ours.all(choices, choices.all(choice, choice.?count.orValue(1) == 1))
      message: >-
        before Kubernetes 1.36, a count gives one GPU twice: write one request for each GPU, and the constraint
        distinctAttribute: gpu.fairslice.io/uuid
    {{- else }}
    - expression: variables.ours.all(choices, choices.all(choice, choice.?count.orValue(1) <= 16))
      message: a container can have at most 16 GPUs
    {{- end }}
    - expression: >-
        variables.devices.?config.orValue([]).all(each, each.?opaque.?driver.orValue('') != 'gpu.fairslice.io'
          || each.opaque.parameters.all(key, key in ['apiVersion', 'kind', 'timeLimit', 'latencySensitive']))
      message: the parameters of gpu.fairslice.io are timeLimit and latencySensitive
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "fairslice.metadata" "fairslice-claims" | nindent 2 }}
spec: {policyName: fairslice-claims, validationActions: [Deny]}
{{- end }}
