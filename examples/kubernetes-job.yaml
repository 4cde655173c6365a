# A job on four pods that resumes after an eviction. Before you apply it:
#
#   kubectl create secret generic solver --from-literal=secret="$(head -c 32 /dev/urandom | base64)"
#
# and put in an image that has rankrun and the program, and a claim that all pods can mount.
apiVersion: v1
kind: Service
metadata:
  name: solver
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: solver
---
apiVersion: batch/v1
kind: Job
metadata:
  name: solver
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 16
  # An eviction sends one pod SIGTERM. All four then save the job and exit 75, and are started again.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore
        onExitCodes:
          containerName: solver
          operator: In
          values: [75]
  template:
    spec:
      subdomain: solver
      restartPolicy: Never
      # The time that a snapshot may take.
      terminationGracePeriodSeconds: 300
      containers:
        - name: solver
          image: solver:1
          workingDir: /data
          command:
            - rankrun
            - --join=tcp://solver-0.solver:29400
            - --nodes=4
            - --node-rank=$(INDEX)
            - --ppn=1
            - --checkpoint-dir=snapshots
            - --checkpoint-every=30m
            - --resume
            - solver
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            # Pods share no home, so each would otherwise make a secret of its own, and be turned away.
            - name: RANKRUN_SECRET
              valueFrom:
                secretKeyRef:
                  name: solver
                  key: secret
          # A restart makes namespaces, which the runtime's default profiles forbid.
          securityContext:
            runAsNonRoot: true
            runAsUser: 1000
            seccompProfile:
              type: Unconfined
            appArmorProfile:
              type: Unconfined
          volumeMounts:
            - name: data
              mountPath: /data
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: solver
        - name: shared-memory
          emptyDir:
            medium: Memory
