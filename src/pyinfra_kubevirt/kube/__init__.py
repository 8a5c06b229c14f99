"""The Kubernetes API: a client, server-side diffs, apply order, readiness and waits."""
