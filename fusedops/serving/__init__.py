"""OpenAI's API: its request and response bodies, which `fusedops batch` shares, and the HTTP server."""
