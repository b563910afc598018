"""A throwaway nginx on loopback."""

import re
import shutil

import pytest
import trustme

from tests.support.processes import ROOT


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


def start_with_tls(live, port, share_port):
    """The manual's block. Returns the file of the certificate authority."""
    authority = trustme.CA()
    authority.cert_pem.write_to_path(live.folder / "ca.pem")
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(live.folder / "site.pem")
    block = re.search(r"```nginx\n(.*?)```", (ROOT / "docs/share.md").read_text(), re.S)[1]
    block = re.sub(r"/etc/ssl/\S+;", f"{live.folder}/site.pem;", block)
    start(live, port, block.replace("443", f"127.0.0.1:{port}").replace(":9000", f":{share_port}"))
    return str(live.folder / "ca.pem")
