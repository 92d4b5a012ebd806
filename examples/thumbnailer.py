"""A service that makes thumbnails of uploaded images.

    python examples/thumbnailer.py [--port 8000]

    curl --data-binary @photo.jpg 'localhost:8000/thumbnail?size=256' -o small.webp

Images come from strangers, so they are decoded in worker processes: a decoder that crashes or
hangs costs one request and one worker. Uploads, pixels and the queue are all bounded.
"""

import argparse
import contextlib
import io
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Query, Request, Response
from PIL import Image, ImageOps
from starlette.exceptions import HTTPException  # far quicker for a worker to import than FastAPI

import aiorun
from aiorun.fastapi import cancel_on_disconnect, install, max_requests

FORMATS = ("JPEG", "PNG", "WEBP", "GIF")
MAX_UPLOAD_BYTES = 16 * 2**20
MAX_PIXELS = 50_000_000
MAX_REQUESTS = 32


@aiorun.op(on="process", concurrent=True, timeout=10)
def shrink(data, size):
    """Return the image as WebP: upright, at most `size` pixels a side, and with no metadata."""
    try:
        with Image.open(io.BytesIO(data), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            image.draft(None, (2 * size, 2 * size))  # a JPEG then decodes at a fraction of its size
            small = image.convert("RGBA" if image.has_transparency_data else "RGB")
            small.thumbnail((size, size))
            ImageOps.exif_transpose(small, in_place=True)
    except Image.DecompressionBombError:
        raise HTTPException(413, f"an image may have up to {MAX_PIXELS:,} pixels") from None
    except Exception:  # Pillow's decoders raise many kinds
        raise HTTPException(422, f"this is not a whole {', '.join(FORMATS)} image") from None
    small.save(output := io.BytesIO(), "WEBP")
    return output.getvalue()


app = FastAPI(title="Thumbnailer", max_body_size=MAX_UPLOAD_BYTES)
install(app, deadline=30, warm_processes=True)


# Nothing is written, so it is safe to stop when the client leaves. The handler reads the body
# itself, so a request that is refused takes up no memory.
@app.post(
    "/thumbnail", dependencies=[Depends(max_requests(MAX_REQUESTS)), Depends(cancel_on_disconnect)]
)
async def thumbnail(request: Request, size: Annotated[int, Query(ge=1, le=1024)] = 128):
    return Response(await shrink(await request.body(), size), media_type="image/webp")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--port", type=int, default=8000)
    port = parser.parse_args().port
    with contextlib.suppress(KeyboardInterrupt):
        uvicorn.run(app, host="127.0.0.1", port=port, timeout_graceful_shutdown=0.3)
