# Records only what admin.conf's user writes. The stand-ins use super-admin.conf.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
rules:
  - level: Metadata
    users: [kubernetes-admin]
    verbs: [create, update, patch, delete, deletecollection]
  - level: None
