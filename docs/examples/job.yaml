# A Kubernetes Job that goes on from its checkpoint after an eviction. See docs/clusters.md.
apiVersion: batch/v1
kind: Job
metadata:
  name: hopper
spec:
  backoffLimit: 6 # exit code 2 gets these tries too: it may be a node's fault, such as a lost GPU
  podFailurePolicy:
    rules:
      - action: Ignore # an eviction is not one of the tries
        onPodConditions: [{type: DisruptionTarget}]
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
