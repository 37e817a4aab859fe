apiVersion: v2
name: example-agent
description: An agent's own chart, with Aegis as its sidecar
version: 0.1.0
dependencies:
  - name: aegis
    version: ">=0.1.0"
    repository: file://../aegis
