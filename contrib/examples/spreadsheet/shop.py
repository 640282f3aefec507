"""A made-up shop's API on HTTPS, which wants the key in $SHOP_KEY. It prints its port.

Usage: shop.py CERTIFICATE PRIVATE_KEY
"""

import os
import ssl
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

REGIONS = ["North", "South", "East", "West"]


def orders() -> str:
    """As a European spreadsheet saves them: with a title, semicolons and decimal commas."""
    rows = ["Orders of the shop", "", "Number;Day;Region;Quantity;Price;Status"]
    for number in range(1, 1001):
        day = f"{number % 28 + 1:02}.{number % 3 + 1:02}.2026"
        status = "cancelled" if number % 10 == 0 else "paid"
        rows.append(f"{number:05};{day};{REGIONS[number % 4]};{number % 5 + 1};{number % 50},25;{status}")
    return "\r\n".join(rows)


class Shop(BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.headers["Authorization"] != f"Bearer {os.environ['SHOP_KEY']}":
            self.send_error(401)
        elif self.path != "/orders.csv":
            self.send_error(404)
        else:
            body = orders().encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)


def main() -> None:
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(sys.argv[1], sys.argv[2])
    server = HTTPServer(("127.0.0.1", 0), Shop)
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    print(server.server_port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main()
