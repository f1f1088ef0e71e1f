"""Lets web pages of other origins call the server, if the options allow any."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from ..core.service_options import ServerOptions


def with_cors(app: ASGIApp, options: ServerOptions) -> ASGIApp:
    """Wraps the application. This must go outside the check of the API key, since a preflight request has no key."""
    lists = (options.allowed_origins, options.allowed_methods, options.allowed_headers)
    if not (options.allow_credentials or any(lists)):
        return app
    origins, methods, headers = (
        getattr(options, name) if name in options.model_fields_set else ["*"]
        for name in ("allowed_origins", "allowed_methods", "allowed_headers")
    )
    return CORSMiddleware(app, origins, methods, headers, allow_credentials=options.allow_credentials)
