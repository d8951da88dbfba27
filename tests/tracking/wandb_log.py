"""Read the log that an offline W&B run leaves: checksummed chunks in blocks of 32 KiB."""

import struct

from wandb.proto.wandb_internal_pb2 import Record

BLOCK, HEADER = 32768, struct.Struct("<IHB")


def records(folder):
    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        data, at, pieces = file.read_bytes(), HEADER.size, b""
        while at + HEADER.size <= len(data):
            if (left := -at % BLOCK) and left < HEADER.size:
                at += left
                continue
            _, length, kind = HEADER.unpack_from(data, at)
            at += HEADER.size + length
            pieces += data[at - length : at]
            if kind in (1, 4):  # a whole record, or its last piece
                found.append(Record.FromString(pieces))
                pieces = b""
    return found


def of_kind(folder, kind):
    return [getattr(r, kind) for r in records(folder) if r.WhichOneof("record_type") == kind]
