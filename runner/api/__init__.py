"""The HTTP side: a file per API. Requests are checked here and reach the engine typed."""
