"""How instep and the nodes of a Slurm job talk: through files, so that nothing has to listen on the network.

Orders hold secrets, so each is sealed with a key that only its node's memory has. A pipe through `srun --jobid` is no
substitute: that srun listens on the submitting host, by default sends its input in the clear, and starts tasks that
lack all that the job's set-up lines have exported.
"""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cryptography.fernet import Fernet
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from instep.records.folders import read_json, write_whole

_PADDING = padding.OAEP(padding.MGF1(hashes.SHA256()), hashes.SHA256(), None)


@dataclass(frozen=True)
class Mailbox:
    root: Path

    def of_node(self, node: int) -> "Mailbox":
        """Each has a folder of its own, so that no listing grows with the job."""
        return Mailbox(self.root / "nodes" / str(node))

    def post(self, name: str, content: Any) -> None:
        write_whole(self.root / f"{name}.json", json.dumps(content))

    def read(self, name: str) -> Any:
        # A listing makes a network file system forget that the file was missing a moment ago.
        is_there = self.root.is_dir() and f"{name}.json" in os.listdir(self.root)
        return read_json(self.root / f"{name}.json") if is_there else None

    def take(self, name: str) -> Any:
        if (content := self.read(name)) is not None:
            (self.root / f"{name}.json").unlink()
        return content


class Key:
    def __init__(self) -> None:
        self._private = rsa.generate_private_key(65537, 2048)
        self.public = (
            self._private.public_key()
            .public_bytes(serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo)
            .decode()
        )

    def unseal(self, sealed: list[str]) -> Any:
        return json.loads(Fernet(self._private.decrypt(bytes.fromhex(sealed[0]), _PADDING)).decrypt(sealed[1]))


def seal(content: Any, public: str) -> list[str]:
    recipient = serialization.load_pem_public_key(public.encode())
    assert isinstance(recipient, rsa.RSAPublicKey)
    once = Fernet.generate_key()
    return [recipient.encrypt(once, _PADDING).hex(), Fernet(once).encrypt(json.dumps(content).encode()).decode()]
