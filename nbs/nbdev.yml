project:
  output-dir: _docs

website:
  title: "cbm_sanity"
  site-url: ""
  description: "Tests that show whether a concept bottleneck model's concepts mean what they say"
  repo-branch: main
  repo-url: ""
