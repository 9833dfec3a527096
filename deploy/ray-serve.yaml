# For `serve deploy`, or as the serveConfigV2 of a KubeRay RayService.
http_options:
  # A Kubernetes Service cannot reach loopback. Other machines can connect, so set ENGINEBOX_API_KEY on the nodes.
  host: 0.0.0.0
  port: 8000

applications:
  - name: enginebox
    import_path: enginebox.cli.ray_serve:build
    args:
      # This file must be on the nodes. A relative path starts from Ray's working folder.
      config: configs/cpu.yaml
      num_replicas: 2
      num_cpus: 1
