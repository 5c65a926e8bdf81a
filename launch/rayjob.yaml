# One run on two nodes of eight H100s, in a Ray cluster that KubeRay makes for it and then removes.
# Replace the words in capitals, which README.md lists.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: grug-tiny
spec:
  entrypoint: >-
    grug run tiny cluster.address=auto run.dir=gs://BUCKET/runs/tiny env_from_shell=[HF_TOKEN]
    cluster.accelerator=h100 cluster.nodes=2 cluster.processes_per_node=8 cluster.devices_per_process=1
    mesh.expert=8
  # Each retry gets a new cluster, and continues from the newest checkpoint in run.dir.
  backoffLimit: 2
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    # The version in the image. KubeRay refuses token authentication without it.
    rayVersion: "2.61.0"
    # KubeRay makes the token, and gives it to every pod and to the job's submitter.
    authOptions:
      mode: token
    headGroupSpec:
      # The launcher runs here, and no worker does.
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          serviceAccountName: grug
          containers:
            - name: head
              image: REGISTRY/grug:cuda
              # The entrypoint inherits this, and env_from_shell passes it on to the workers.
              env:
                - name: HF_TOKEN
                  valueFrom:
                    secretKeyRef: {name: grug-secrets, key: HF_TOKEN}
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
    workerGroupSpecs:
      - groupName: h100
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {num-cpus: "192"}
        template:
          spec:
            serviceAccountName: grug
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: worker
                image: REGISTRY/grug:cuda
                resources:
                  requests: {cpu: "192", memory: 1600Gi, nvidia.com/gpu: 8}
                  limits: {memory: 1600Gi, nvidia.com/gpu: 8}
