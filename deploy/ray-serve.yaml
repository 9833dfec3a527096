# From the repository's root:  serve run deploy/ray-serve.yaml
http_options:
  host: 127.0.0.1
  port: 8000

applications:
  - name: enginebox
    import_path: enginebox.cli.ray_serve:build
    args:
      config: configs/cpu.yaml
      num_replicas: 2
      num_cpus: 1
