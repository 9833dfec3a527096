# kubectl apply -k deploy/kubernetes/four-gpus
# Put the name that you pushed the image under in ../gpu/kustomization.yaml.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../gpu
configMapGenerator:
  - name: enginebox
    behavior: replace
    files: [enginebox.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: enginebox
      spec:
        progressDeadlineSeconds: 11400
        template:
          spec:
            containers:
              - name: enginebox
                # Three hours: the first start downloads 135 GiB and builds four engines, one after another.
                startupProbe: {failureThreshold: 2160}
                # /cache needs 410 GiB of disk, for the download and the bundle.
                resources:
                  limits: {cpu: "8", memory: 192Gi, nvidia.com/gpu: 4}
                volumeMounts:
                  - {name: shm, mountPath: /dev/shm}
            volumes:
              # NCCL links the ranks through /dev/shm, and a pod's default of 64 MB is too small.
              - name: shm
                emptyDir: {medium: Memory, sizeLimit: 1Gi}
