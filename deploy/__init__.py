"""The ways to run Outrider on a cluster: the Serve application, the batch job and the KubeRay manifests."""
