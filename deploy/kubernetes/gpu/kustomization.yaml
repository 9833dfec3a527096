# kubectl apply -k deploy/kubernetes/gpu
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - ../cpu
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
        # An old pod goes first. By default the new one would, and would wait for ever if no GPU is spare.
        strategy:
          type: RollingUpdate
          rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
        template:
          spec:
            containers:
              - name: enginebox
                # The name that you pushed the image under.
                image: enginebox:tensorrt
                # Mostly for the build, with room to spare: `enginebox inspect` gives TensorRT-RTX's need.
                resources:
                  limits: {cpu: "4", memory: 56Gi, nvidia.com/gpu: 1}
