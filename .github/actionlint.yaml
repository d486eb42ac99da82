self-hosted-runner:
  labels: [sm80, sm89, sm90, sm100, sm120, gfx90a, gfx942, gfx950, gfx1100, gfx1201]
