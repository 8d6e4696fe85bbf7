"""The `gpu-birch devices` command."""

import json

import click

from gpu_birch.cli import options


@click.command()
@options.as_json
def devices(as_json: bool) -> None:
    """List the devices, the default device, and the reason why a GPU is unusable."""
    from gpu_birch.host.devices import describe_devices

    lines = describe_devices()
    click.echo(json.dumps(lines, indent=2) if as_json else "\n".join(lines))
