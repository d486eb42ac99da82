self-hosted-runner:
  labels: ["sm*", "gfx*"]
