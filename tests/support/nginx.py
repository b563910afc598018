"""A throwaway nginx on loopback."""

import shutil

import pytest


def start(live, port, http_block):
    """Run it as one process, with `http_block` inside its `http { }`, and return that process."""
    executable = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin") or pytest.skip("needs nginx")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    folders = "".join(f"{kind}_temp_path {live.folder}/nginx-{kind};\n" for kind in kinds)
    settings = live.folder / "nginx.conf"
    settings.write_text(
        f"daemon off; master_process off; pid {live.folder}/nginx.pid; error_log stderr;\n"
        f"events {{}}\nhttp {{\naccess_log off;\n{folders}{http_block}\n}}\n"
    )
    return live.spawn([executable, "-e", "stderr", "-c", settings], port)
