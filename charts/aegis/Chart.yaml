apiVersion: v2
name: aegis
description: A policy gateway for AI agents, as a sidecar, a standalone gateway or a fleet's hub
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.30.0-0"
