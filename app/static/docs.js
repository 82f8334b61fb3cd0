// Starting Swagger UI at /docs.

const description = await (await fetch("openapi.json")).json();

SwaggerUIBundle({
  dom_id: "#swagger-ui",
  // Requests go where this page came from, whatever prefix a proxy has put it under.
  spec: { ...description, servers: [{ url: new URL(".", location).href.slice(0, -1) }] },
  deepLinking: true,
  validatorUrl: null, // its badge comes from another host
});
