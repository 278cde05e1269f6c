# A router in each pod of a gateway or application, which calls it on loopback.
application:
  containers:
    - name: gateway
      image: registry.example.com/gateway:1.0
      env:
        - {name: OPENAI_BASE_URL, value: "http://127.0.0.1:8000/v1"}
      ports:
        - {name: http, containerPort: 8080}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}

service:
  port: 80

discovery:
  selector: app=vllm
