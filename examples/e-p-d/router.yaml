backends:
  - {url: "http://127.0.0.1:8101", role: encode}
  - {url: "http://127.0.0.1:8102", role: prefill}
  - {url: "http://127.0.0.1:8103", role: decode}
# With these, only the encoder gets pixels, and it pulls them from the router.
frontend_decoding: true
media_url: http://127.0.0.1:8000
