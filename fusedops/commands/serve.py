"""`fusedops serve`."""

import argparse
import gc
import importlib.util
import logging
import os
import signal
import sys

from fusedops.commands.session import Checkpoint, say

_SWITCH_SECONDS = 0.0005


def _prepare_process() -> None:
    handler, log = logging.StreamHandler(), logging.getLogger("fusedops.serving")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # After each kernel, the model's thread may wait this long for one that is parsing a body. The default is 5 ms.
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.freeze()  # Collections then skip the millions of objects of torch and transformers.


def run(args: argparse.Namespace) -> None:
    for module in ("fastapi", "uvicorn", "prometheus_client"):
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
    _prepare_process()
    say(f"serving {name} at {listener.url}")
    server.run()
