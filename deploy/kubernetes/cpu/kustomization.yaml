# kubectl apply -k deploy/kubernetes/cpu
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - server.yaml
# The map's name gets a hash of the file, so changing a setting rolls the pods.
configMapGenerator:
  - name: enginebox
    files: [enginebox.yaml]
# Put the name that you pushed the image under in newName.
images:
  - {name: enginebox, newName: enginebox, newTag: cpu}
