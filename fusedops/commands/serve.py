"""`fusedops serve`."""

import argparse
import importlib.util
import os
import signal

from fusedops.commands.session import Checkpoint, say


def run(args: argparse.Namespace) -> None:
    for module in ("fastapi", "uvicorn"):
        if importlib.util.find_spec(module) is None:
            raise ImportError(f"fusedops serve needs {module}: install fusedops with its [serve] extra")
    from fusedops.serving.server import Listener, Server

    api_key = os.environ.get("FUSEDOPS_API_KEY") if args.api_key is None else args.api_key
    listener, checkpoint = Listener(args.host, args.port, api_key), Checkpoint(args)
    engine = checkpoint.load(args.batch_size, args.cache_tokens, checkpoint_sampling=True)
    name = args.name or checkpoint.name
    server = Server(listener, engine, name, args.max_requests)

    def finish_and_stop(*_: object) -> None:
        """A second signal gets the usual treatment, which ends the process at once."""
        for number, handler in usual.items():
            signal.signal(number, handler)
        server.stop()

    usual = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    for number in usual:
        signal.signal(number, finish_and_stop)
    say(f"serving {name} at {listener.url}")
    server.run()
