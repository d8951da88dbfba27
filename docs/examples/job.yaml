# A Kubernetes Job that goes on from its checkpoint after an eviction. See docs/docker.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: hopper
spec:
  backoffLimit: 3
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is not one of the three tries
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob # a wrong request will not mend itself
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 60
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: berth
          image: berth # as you have tagged and pushed it
          args:
            - algo=sac
            - env=Hopper-v5
            - device=cuda
            - checkpoint.grace=50
            - hydra.run.dir=outputs/hopper
            - resume=true
          resources:
            limits: {nvidia.com/gpu: 1, cpu: 4, memory: 8Gi}
          volumeMounts:
            - {name: outputs, mountPath: /work/outputs}
      volumes:
        - name: outputs
          persistentVolumeClaim: {claimName: berth-outputs}
